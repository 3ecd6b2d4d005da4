"""An export with our modelling file behaves as a stock model does, in old and new transformers."""

import json
import shutil

import pytest
from conftest import QWEN3, Project, in_full, result_of
from readers import run_in
from test_export import export, greedy


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("exports"))
    stock = export(project.train("qwen", *QWEN3, "model.rope_theta=77"), project.folder / "stock")
    learned = project.train("classic", "model.tie_embeddings=true", "moe.selection_bias=true")
    learned = export(learned, project.folder / "learned")
    own = shutil.copytree(stock, project.folder / "own")
    shutil.copy(learned / "modeling_conclave.py", own)
    ours, theirs = (json.loads((f / "config.json").read_text()) for f in (learned, stock))
    config = theirs | {
        key: ours[key] for key in ("architectures", "model_type", *ours.keys() - theirs.keys())
    }
    config |= {"positions": "rope", "qk_norm": True, "selection_bias": False}
    del config["rope_parameters"]
    (own / "config.json").write_text(json.dumps(config))
    return stock, own, learned


@pytest.mark.parametrize("version", ["oldest", in_full("own"), "newest"])
def test_an_export_behaves_as_a_stock_model_does(folders, version):
    run_in(version, "in_transformers.py", version, *folders)
    learned = folders[2]
    saved = learned.parent / f"saved{version}"
    assert result_of("inspect", saved)["parameters"] > result_of("inspect", learned)["parameters"]
    assert greedy(saved, "the", 4)["text"] == greedy(learned, "the", 4)["text"]
