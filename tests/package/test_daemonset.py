"""The manifests, against Kubernetes' own schemas and against the image that they run."""

import pytest
from pod import CONTAINER, instruction, manifests, pod_spec

kubernetes = pytest.importorskip("kubernetes_validate")


@pytest.mark.parametrize("version", ["1.25", "1.37"])
@pytest.mark.parametrize("kind", ["ConfigMap", "DaemonSet"])
def test_the_schema_accepts_it(kind, version):
    assert kubernetes.validate(manifests()[kind], version, strict=True) == version


def test_the_schema_refuses_a_misspelt_field():
    daemonset = manifests()["DaemonSet"]
    context = daemonset["spec"]["template"]["spec"]["containers"][0]["securityContext"]
    context["readOnlyRootFileSystem"] = context.pop("readOnlyRootFilesystem")
    with pytest.raises(kubernetes.ValidationError, match="readOnlyRootFileSystem"):
        kubernetes.validate(daemonset, "1.37", strict=True)


def test_its_policy_is_valid_with_or_without_the_example(ovctl, tmp_path):
    text = manifests()["ConfigMap"]["data"]["policy.yaml"]
    for rules, policy in enumerate([text, text.replace("\n  # ", "\n  ")]):
        (tmp_path / "policy.yaml").write_text(policy)
        assert ovctl.json("policy", "check", "policy.yaml")["rules"] == rules


def test_it_takes_no_gpu_from_the_scheduler():
    spec = pod_spec()
    for container in spec["initContainers"] + spec["containers"]:
        for amounts in container.get("resources", {}).values():
            assert set(amounts) <= {"cpu", "memory"}
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in spec["containers"][0]["env"]


def test_what_the_schema_cannot_see_agrees(ovctl):
    documents, spec = manifests(), pod_spec()
    daemonset, context = documents["DaemonSet"]["spec"], spec["securityContext"]
    assert daemonset["selector"]["matchLabels"] == daemonset["template"]["metadata"]["labels"]
    maps = [volume["configMap"]["name"] for volume in spec["volumes"] if "configMap" in volume]
    assert maps == [documents["ConfigMap"]["metadata"]["name"]]
    assert instruction("USER") == f"{context['runAsUser']}:{context['runAsGroup']}"

    image = f"ovd:{ovctl('--version').stdout.split()[1]}"
    assert {each["image"] for each in spec["initContainers"] + spec["containers"]} == {image}
    assert f"-t {image} " in (CONTAINER / "Containerfile").read_text()
