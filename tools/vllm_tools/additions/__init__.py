"""The Python packages of an image file. Side stages download and build them, and a late layer installs them.

The late step mounts no secret, because BuildKit 0.13 would first hash the whole image.
"""
