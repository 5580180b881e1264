"""The `lmms_eval.models` entry point. Every start of lmms-eval loads it, so it only names the model."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("contrafuse", chat_class_path="contrafuse.integrations.lmms_model.Contrafuse")
