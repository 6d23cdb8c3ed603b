def ready_or_warn() -> bool:
    return False


def refusal(device: str) -> str | None:
    return "not built"
