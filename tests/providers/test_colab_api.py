"""The public API's provider, beyond the contract of all providers."""

import uuid

import jsonschema
import pytest

from colab_persist_ext import AllocationRefusedError, Hardware, ProviderError
from colab_persist_ext.providers import ProviderOptions, provider_type
from tests.standin import Refusal, public_api


def connect(colab, home, project="a-project"):
    return provider_type("colab-api").create(
        ProviderOptions(home, colab.credentials, colab.url, project, "2026.07")
    )


@pytest.mark.parametrize("refusal", public_api.REASONS)
def test_only_a_lack_of_stock_is_worth_waiting_for(control_plane, tmp_path, refusal):
    control_plane.faults.refusal = refusal
    with pytest.raises(AllocationRefusedError) as refused:
        connect(control_plane, tmp_path).allocate(str(uuid.uuid4()), Hardware("v5e1"), 30)
    assert refused.value.may_pass == (refusal is Refusal.OUT_OF_STOCK)


def test_a_lost_reply_finds_the_machine_and_asks_for_no_second(control_plane, tmp_path):
    control_plane.faults.assign_reply_lost = True
    provider = connect(control_plane, tmp_path)
    assert provider.allocate(str(uuid.uuid4()), Hardware("CPU"), 30).url
    assert [r.method for r in control_plane.requests if "v1beta" in r.path].count("POST") == 1
    control_plane.expire_tokens()
    assert len(provider.machines()) == 1
    control_plane.faults.listing_down = True
    with pytest.raises(ProviderError):
        provider.machines()


def test_a_missing_project_and_a_wrong_plan_are_named(control_plane, tmp_path):
    assert "name that in quota_project" in connect(control_plane, tmp_path, None).sign_in().detail
    control_plane.eligible = ["T4"]
    with pytest.raises(AllocationRefusedError, match="not eligible for A100"):
        connect(control_plane, tmp_path).check(Hardware("A100"))


@pytest.mark.parametrize(
    "body", [{"spec": {}}, {"runtimeSpec": {"shape": "HM"}}, {"connectionInfo": {}}]
)
def test_the_stand_in_would_notice_a_request_that_google_does_not_define(body):
    schema = public_api.as_json_schema({"$ref": "Runtime"}, public_api.discovery("v1beta"), True)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(body, schema)
