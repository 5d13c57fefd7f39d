"""The official Hugging Face layout of Kimi K3, read and written."""

from k3lab.model.huggingface.folder import read_config, read_weights, write_folder, write_weights
from k3lab.model.huggingface.settings import check_exportable

__all__ = ["check_exportable", "read_config", "read_weights", "write_folder", "write_weights"]
