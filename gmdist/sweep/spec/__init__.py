"""A sweep's spec, and its grid."""
