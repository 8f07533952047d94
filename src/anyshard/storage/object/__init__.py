"""A store in S3, Google Cloud Storage or Azure.

Most modules need the optional package obstore, so nothing is imported here.
"""
