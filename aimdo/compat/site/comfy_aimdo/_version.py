"""The version whose API this is."""

version = __version__ = "0.6.2"
version_tuple = __version_tuple__ = (0, 6, 2)
commit_id = __commit_id__ = None
