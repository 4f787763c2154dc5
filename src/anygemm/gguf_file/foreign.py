"""Says what a file is when it is not GGUF, since the usual mistakes each have a remedy."""

_CONVERT = "Convert the model with llama.cpp's convert_hf_to_gguf.py, or download a GGUF of it."


def describe_foreign(head: bytes) -> str:
    """What a file that starts with `head` is, and what to do about it."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "it is empty. The download or copy probably failed: do it again."
    if text.startswith(b"version ") and b"git-lfs" in text:
        return "it is a Git LFS pointer to one. Run `git lfs pull` in its repository."
    if text.startswith(b"<") and (b"<html" in text or b"<!doctype html" in text):
        return (
            "it is an HTML page. Download the file itself and not the page about it: on Hugging "
            "Face the link has /resolve/ in place of /blob/, and a gated model needs a login."
        )
    if head[4:8] == bytes(4) and head[8:9] == b"{":  # a 64-bit length, then that much JSON
        return f"it is a safetensors file. {_CONVERT}"
    if head.startswith(b"PK\x03\x04"):
        return f"it is a zip archive, as PyTorch checkpoints are. {_CONVERT}"
    if head.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return "it is in the GGML format that GGUF replaced. Download a GGUF of the model."
    return f"it starts with {head[:4]!r} and not b'GGUF'. Check the path, or download it again."
