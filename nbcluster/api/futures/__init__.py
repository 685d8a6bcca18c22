"""The parts of `nbc.Executor` and of the joblib backend."""
