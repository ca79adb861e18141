"""What remains when another library drops a private name, and that no other folder uses one."""

import re
import textwrap

import pytest

from tests.support import ROOT, run

WITHOUT_PRIVATE_NAMES = """
    import pkgutil

    resolve_name = pkgutil.resolve_name

    def resolve_public_name(name):
        if name.startswith("torch"):
            raise AttributeError(name)
        return resolve_name(name)

    import pytest, torch
    from torch.autograd import forward_ad

    pkgutil.resolve_name = resolve_public_name
    import jitsparse as js
    pkgutil.resolve_name = resolve_name

    dense = torch.tensor([[1.0, 0, 2], [0, 3, 0]])
"""


def run_without_private_names(code):
    return run("-c", textwrap.dedent(WITHOUT_PRIVATE_NAMES) + textwrap.dedent(code))


@pytest.mark.slow
def test_training_works_without_torchs_private_names():
    output = run_without_private_names("""
        dataset = js.SparseDataset(dense.to_sparse(), [0, 1])
        layer = js.SparseEmbeddingBag(3, 2)
        optimizer = js.SparseAdam(layer.parameters())
        for x, _ in js.SparseLoader(dataset, 2, layout="matrix"):
            out = layer(x * 2)
            torch.testing.assert_close(out, 2 * dense @ layer.weight)
            out.sum().backward()
            optimizer.step()
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.zeros(3), torch.ones(3))
            print(forward_ad.unpack_dual(js.as_csr(dense) @ dual).tangent.tolist())
    """)
    assert output.strip() == "[3.0, 3.0]"


@pytest.mark.slow
def test_a_feature_that_lost_its_private_name_says_so():
    output = run_without_private_names("""
        with pytest.raises(RuntimeError) as caught:
            js.SparseCollate()([(dense[0].to_sparse(), "a")])
        print(caught.value)
    """)
    assert "collating nested samples needs torch.utils.data._utils" in output


@pytest.mark.slow
def test_only_a_checkpoint_of_release_0_1_installs_the_optimizer_hook():
    code = """
        import copy, torch, jitsparse as js
        from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

        layer = copy.deepcopy(js.SparseLinear(3, 2))
        layer.load_state_dict(layer.state_dict())
        transposed = torch.ones(layer.weight.shape[::-1]).T
        layer.load_state_dict(layer.state_dict() | {"weight": transposed})
        print(len(hooks))
        layer.load_state_dict(torch.load("tests/stored/linear1.pt")["model"])
        print(len(hooks))
    """
    assert run("-c", textwrap.dedent(code)).split() == ["0", "1"]


def test_private_names_of_other_libraries_stay_in_their_folder():
    private_use = re.compile(
        r"\b(torch|numba|scipy|np)(\.\w+)*\._[a-zA-Z]|from (torch|numba)\S* import _"
        r"|\._(indices|values|getvalue)\(|\._version\b|__pl_"
    )
    sources = [path for path in ROOT.glob("jitsparse/**/*.py") if "_compat" not in path.parts]
    assert [path.name for path in sources if private_use.search(path.read_text("utf-8"))] == []
