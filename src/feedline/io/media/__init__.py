"""The workings of the decoders whose public functions are in `io/images.py`, `io/audio.py` and `io/video.py`."""
