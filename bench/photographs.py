"""Images and videos for the workloads, made from the photographs that scikit-image and scikit-learn ship.

| Photograph | Credit |
|---|---|
| astronaut | NASA, public domain |
| chelsea | Stefan van der Walt, CC0 |
| coffee | Rachel Michetti, CC0 |
| rocket | SpaceX, public domain |
| motorcycle | Middlebury 2014 stereo data, by Nesic, Westling, Wang, Kitajima, Krathwohl and Scharstein |
| china, flower | danielbuechele on Flickr, CC BY 2.0 |
"""

import io

import numpy as np
from PIL import Image, ImageOps


def photographs():
    from skimage import data
    from sklearn.datasets import load_sample_images

    arrays = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    return [Image.fromarray(array) for array in (*arrays, *load_sample_images().images)]


def jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def fitted(size):
    """Each photograph, scaled and trimmed to `size`, which is (width, height)."""
    return [ImageOps.fit(image, size, Image.Resampling.LANCZOS) for image in photographs()]


def tiled(size):
    """As many pictures, each tiled from the photographs at 500x375, so that it is sharp down to the pixel."""
    tiles, pictures = fitted((500, 375)), []
    corners = [(left, top) for top in range(0, size[1], 375) for left in range(0, size[0], 500)]
    for first in range(len(tiles)):
        pictures.append(picture := Image.new("RGB", size))
        for number, corner in enumerate(corners, first):
            picture.paste(tiles[number % len(tiles)], corner)
    return pictures


def write_pan(path, picture, frames):
    """A video of 640x360 at 30 frames a second that pans over `picture`: H.264 with B-frames, a keyframe in 2 s."""
    import av

    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "g": "60"}
        stream = container.add_stream("libx264", 30, width=640, height=360, pix_fmt="yuv420p", options=options)
        for number in range(frames):
            left, top = 150 + 140 * np.sin(number / 50), 100 + 90 * np.cos(number / 70)
            view = picture.resize((640, 360), Image.Resampling.BILINEAR, (left, top, left + 640, top + 360))
            container.mux(stream.encode(av.VideoFrame.from_image(view)))
        container.mux(stream.encode(None))
