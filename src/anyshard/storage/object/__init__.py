"""A store in S3, Google Cloud Storage or Azure.

All modules but `credentials` need the optional package obstore, so nothing is imported here.
"""
