import pytest
import zoo

from contrafuse.prompts.reader import Reader


@pytest.fixture
def reader_for():
    """Makes a reader of a family's shared processor, or of a fresh one for a test that changes it."""

    def make(family, fresh=False):
        model, processor = zoo.build(family) if fresh else zoo.load(family)
        return Reader(processor, model.config.image_token_id, 4096, 1 << 24)

    return make
