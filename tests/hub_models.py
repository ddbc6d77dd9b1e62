import pytest


def require_hub_model(name):
    """Skip the test if the hub, which may be a partial mirror, answers that it does not serve this model."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except hub.errors.HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        pytest.skip(f"the hub answers {error.response.status_code} for {name}")
