"""Folders on a disk or in object storage, which are written whole or not at all."""
