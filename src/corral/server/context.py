"""What apis/ollama still imports. The route makes this check, so the call there can simply go."""


def require_admin(action: str) -> None:
    """Do nothing."""
