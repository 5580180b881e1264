"""Request files, and a tiny model on disk to answer them."""

import json

import zoo

from contrafuse.datasets.results import read_results

NOUNS = ("dog", "cat", "bus", "kite", "clock", "chair", "spoon")


def save_model(folder, family="llava"):
    for part in zoo.load(family):
        part.save_pretrained(folder)
    return folder


def questions(folder, count, images=3):
    """Rows that take turns among the images, which are saved in `folder`."""
    for number in range(images):
        zoo.picture(number).save(folder / f"{number}.png")
    return [
        {"id": n, "image": f"{n % images}.png", "prompt": f"Is there a {NOUNS[n % len(NOUNS)]}, {n}?"}
        for n in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def answers(output):
    """What must not depend on batching or caches."""
    return [(row.fields, row.result.get("token_ids"), row.error) for row in read_results(output)]
