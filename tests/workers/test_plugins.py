import json
import sys
from dataclasses import asdict
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import pytest
import torch

from kenian_schemas.catalog import Choice, Interval, Setting
from kenian_workers import Artifact, Bounds, InputError, register_optimizer, register_workload
from kenian_workers.catalog import load_catalog, load_installed
from kenian_workers.context import Context
from kenian_workers.errors import PluginError
from kenian_workers.loading import MAX_CACHED_WORKLOADS, load_workload
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.reproducibility.hashes import (
    hash_kenian_code,
    hash_plugin,
    hash_tensors,
    hash_text,
    hash_user_code,
)
from tests.workers.toys import (
    create_split,
    inspect_workload,
    register_plugin,
    register_toy,
    run_trial,
)

pytestmark = pytest.mark.usefixtures("registry")
EXAMPLES = Path(__file__).parents[2] / "examples"
PLUGIN = """
import torch
from kenian_workers import register_optimizer

@register_optimizer("mine")
def build(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr)
"""


def write_file(directory, name, text):
    (directory / name).write_text(text)
    return directory / name


def test_the_examples_load_once_and_train():
    files = [EXAMPLES / "my_optimizer.py", EXAMPLES / "my_workload.py"]
    catalog = load_catalog(files)
    assert load_catalog(files * 2) == catalog
    assert catalog.optimizers["my-optimizer"].description.startswith("Signum")
    assert catalog.workloads["my-workload"].settings["steps"].default == 500
    json.dumps(asdict(catalog), allow_nan=False)
    workload = Choice(name="my-workload", settings={})
    assert inspect_workload(workload).pack_width == 32
    assert run_trial(workload, "my-optimizer", phase="evaluation", lr=0.01).test_accuracy > 0.8


def test_an_installed_package_provides_plug_ins_by_entry_point(tmp_path):
    write_file(tmp_path, "installed_plugin.py", PLUGIN)
    (info := tmp_path / "installed_plugin-1.0.dist-info").mkdir()
    write_file(info, "METADATA", "Name: installed-plugin\nVersion: 1.0\n")
    write_file(info, "entry_points.txt", "[kenian.plugins]\nmine = installed_plugin\n")
    sys.path.append(str(tmp_path))
    load_installed.cache_clear()
    assert "mine" in load_catalog().optimizers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLUGIN + "1 / 0", r"line 8, cannot be loaded\. ZeroDivisionError"),
        (PLUGIN + "def broken(:", r"SyntaxError.*line 8"),
        (PLUGIN + "import absent_package", "No module named 'absent_package'"),
        (PLUGIN + "raise SystemExit(2)", "SystemExit"),
        (PLUGIN + PLUGIN, "'mine' is taken twice"),
        (PLUGIN.replace("mine", "adamw"), r"taken twice: by .*built_in\.py and by .*plugin\.py"),
        (PLUGIN.replace('("mine")', ""), "under a name"),
        (PLUGIN.replace("lr=0.1", "trace_penalty=0"), "a setting of the trainer"),
        (PLUGIN.replace("model, lr=0.1", ""), "must take the model"),
        (PLUGIN.replace('"mine"', '"mine", reduces_to="sgd", off={"rho": 0}'), "names 'rho'"),
        ("x = 1", "registers nothing"),
    ],
)
def test_a_broken_file_is_named_in_the_error_and_registers_nothing(tmp_path, text, message):
    before, file = load_catalog(), write_file(tmp_path, "plugin.py", text)
    with pytest.raises(PluginError, match=message) as raised:
        load_catalog([file])
    assert str(file) in str(raised.value)
    assert load_catalog() == before
    assert "mine" in load_catalog([write_file(tmp_path, "plugin.py", PLUGIN)]).optimizers


def test_unknown_files_and_names_are_rejected(tmp_path):
    with pytest.raises(PluginError, match="does not exist"):
        load_catalog([tmp_path / "absent.py"])
    with pytest.raises(InputError, match="did you mean 'adamw'"):
        run_trial(register_toy(), "adam")
    with pytest.raises(InputError, match="no setting 'rate'"):
        run_trial(register_toy(), rate=0.1)
    with pytest.raises(PluginError, match="names 'step'"):
        register_workload("mine", step=3)
    register_optimizer("mine", reduces_to="absent", off={})(lambda model: None)
    with pytest.raises(PluginError, match="'absent', which is not registered"):
        load_catalog()


def test_settings_are_read_from_a_signature_and_restored_to_its_types():
    received = {}

    def build(
        model,
        needed,
        lr=0.1,
        decay=0,
        rank=4,
        betas=(0.9, 0.99),
        limit=None,
        activation=torch.relu,
        *,
        mode: Literal["a", "b"] = "a",
        size: Annotated[int, Bounds(above=0)] | None = 3,
        pair: "tuple[float, float]" = (1, 2),
        other: "Unknown" = True,  # noqa: F821
        **extra_options,
    ):
        received.update(locals())
        return torch.optim.SGD(model.parameters())

    name = register_plugin(build)
    settings = load_catalog().optimizers[name].settings
    trainer_keywords = OPTIMIZERS[name].trainer_keywords
    assert {key: setting for key, setting in settings.items() if key not in trainer_keywords} == {
        "needed": Setting(type="any", required=True),
        "lr": Setting(type="float", default=0.1),
        "decay": Setting(type="float", default=0),
        "rank": Setting(type="int", default=4),
        "betas": Setting(type="numbers", default=[0.9, 0.99]),
        "limit": Setting(type="any", nullable=True),
        "mode": Setting(type="str", default="a", choices=["a", "b"]),
        "size": Setting(type="int", default=3, nullable=True, above=0),
        "pair": Setting(type="numbers", default=[1, 2], length=2),
        "other": Setting(type="bool", default=True),
    }
    run_trial(register_toy(), name, needed="yes", betas=[0.5, 0.6], decay=2.0)
    assert (received["betas"], received["needed"], received["extra_options"]) == (
        (0.5, 0.6),
        "yes",
        {},
    )
    assert type(received["decay"]) is int
    with pytest.raises(InputError, match="'needed' is required"):
        run_trial(register_toy(), name)


def test_a_workload_is_built_once_from_its_upload_and_the_cache_is_bounded(tmp_path):
    build_calls, workload = [], load_workload(register_toy(), Context()).definition

    @register_workload("mine")
    def build(data: Artifact, size: int = 0):
        build_calls.append((data.read_text(), size))
        return workload

    context = Context(artifacts={"id": write_file(tmp_path, "upload", "rows")})
    sizes = [0, 0, *range(1, MAX_CACHED_WORKLOADS + 1), 0]
    for steps, size in enumerate(sizes):
        settings = {"data": "id", "size": size, "steps": steps}
        assert load_workload(Choice(name="mine", settings=settings), context).recipe.steps == steps
    assert build_calls == [("rows", size) for size in sizes[1:]]
    with pytest.raises(InputError, match="upload other is not available"):
        load_workload(Choice(name="mine", settings={"data": "other"}), context)


def test_a_split_of_unequal_lengths_is_rejected():
    uneven = create_split(5, 0)._replace(targets=torch.zeros(4))
    with pytest.raises(InputError, match="validation split has 5 inputs and 4 targets"):
        inspect_workload(register_toy(validation=uneven))


def test_inspection_describes_the_workload():
    digits = inspect_workload(Choice(name="digits-mlp", settings={}))
    assert digits.description == "Handwritten 8×8 digits with a GELU MLP."
    inspected = inspect_workload(register_toy(notes=["a note"]), ["adamw", "sgd"])
    assert inspected.parameter_count == 4 * 8 + 8 + 8 * 3 + 3
    assert inspected.split_sizes == {"train": 50, "validation": 30, "test": 40}
    assert inspected.notes == ["a note"]
    assert inspected.environment.versions["torch"] == torch.__version__
    assert inspected.packable == ["adamw", "sgd"]
    assert (
        inspect_workload(register_toy()).data_hash
        == inspected.data_hash
        != inspect_workload(register_toy(test=create_split(40, 9))).data_hash
    )


def test_a_tensors_hash_ignores_its_layout_and_nothing_else():
    values = torch.arange(12.0).view(3, 4)
    variants = [values.view(4, 3), values.flip(0), values.bfloat16(), values.view(torch.int32)]
    assert hash_tensors([values]) == hash_tensors([values.T.contiguous().T])
    assert len({hash_tensors([tensor]) for tensor in [values, *variants]}) == 5


def test_the_code_hash_is_of_the_plug_in_as_it_was_loaded(tmp_path):
    file = write_file(tmp_path, "plugin.py", PLUGIN)
    load_catalog([file])
    expected = hash_plugin.__wrapped__(file)
    file.write_text(PLUGIN + "# edited")
    assert hash_user_code(file, "any job") == expected != hash_plugin.__wrapped__(file)
    hashes = inspect_workload(register_toy(), ["mine", "adamw"]).optimizer_code_hashes
    assert hashes["mine"] != hashes["adamw"]


def test_a_package_whose_distribution_has_another_name_is_hashed_by_version(tmp_path):
    file = write_file(tmp_path, "plugin.py", "try:\n    pass\nfinally:\n    import sklearn\n")
    expected = hash_text(
        sha256(file.read_bytes()).hexdigest(), f"sklearn {version('scikit-learn')}"
    )
    assert hash_plugin(file) == expected


def test_the_code_hash_covers_local_imports_and_installed_versions(tmp_path):
    file = write_file(tmp_path, "plugin.py", "def build():\n    import sibling, packaged\n")
    write_file(tmp_path, "sibling.py", "from further import rule")
    (site := tmp_path / "site-packages").mkdir()
    (info := site / "packaged-1.dist-info").mkdir()
    write_file(site, "packaged.py", "")
    sys.path += [str(tmp_path), str(site)]

    def compute_code_hash(rule, version):
        write_file(tmp_path, "further.py", f"rule = {rule}")
        write_file(info, "METADATA", f"Name: packaged\nVersion: {version}\n")
        return hash_plugin.__wrapped__(file)

    assert compute_code_hash(1, 1) == compute_code_hash(1, 1)
    assert len({compute_code_hash(1, 1), compute_code_hash(2, 1), compute_code_hash(1, 2)}) == 3


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"radius": [1]}, "names 'radius'"),
        ({"rho": {"low": 0, "high": 0.5, "log": True}}, "above 0"),
        ({"rho": {"low": 0.5, "high": 0.1}}, "below"),
        ({"rho": {"min": 0.1, "max": 0.5}}, "low"),
        ({"rho": {"low": 0.1, "high": 2}}, "the value 2"),
        ({"rho": 0.1}, "a list of values or a range"),
        ({"schedule": ["linear"]}, "the value 'linear'"),
    ],
)
def test_an_optimizers_tuning_space_is_validated(tune, message):
    def build(model, rho: Annotated[float, Bounds(at_most=1)] = 0.05): ...

    with pytest.raises(PluginError, match=message):
        register_optimizer("tuned", tune=tune)(build)
    valid_tune = {"rho": {"low": 0.01, "high": 0.5, "log": True}, "warmup": (0, 0.1)}
    register_optimizer("tuned", tune=valid_tune)(build)
    expected = {"rho": Interval(low=0.01, high=0.5, log=True), "warmup": [0, 0.1]}
    assert load_catalog().optimizers["tuned"].tune == expected


def test_the_hash_of_kenians_code_covers_every_numerical_module(monkeypatch):
    assert inspect_workload(Choice(name="friedman-mlp", settings={})).data_hash
    assert OPTIMIZERS["adamw"].is_built_in
    read_files, read_bytes = set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda file: read_files.add(file) or read_bytes(file))
    hash_kenian_code.__wrapped__()
    kenian_packages = ("kenian_kernels", "kenian", "kenian_workers")
    modules = [
        module for name, module in sys.modules.items() if name.partition(".")[0] in kenian_packages
    ]
    assert {Path(module.__file__) for module in modules} <= read_files
