def unavailable() -> str:
    return "it is not built"
