"""The kernels as scikit-learn estimators."""
