import jax
import plugins
import pytest
from jax.sharding import PartitionSpec as P
from support import assert_close, mlp, plain_mlp, trained

import meshfit
from meshfit.strategies import check_strategy, register


@pytest.mark.parametrize("devices", [(), (1, 4, 6)])
def test_our_strategies_conform(strategy, devices):
    check_strategy(strategy, devices=devices)


@pytest.mark.parametrize("name", ["jit", "zero1", "fsdp"])
@pytest.mark.parametrize(
    "widths", [{"replicas": 2}, {"tensor": 2}, {"replicas": 2, "tensor": 2}, {"tensor": 8}]
)
def test_hybrid_and_tensor_layouts_conform(name, widths):
    check_strategy(name, **widths)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (plugins.NoSum, "sum must"),
        (plugins.NoGatherGradient, "gather's gradient"),
        (plugins.Unnamed, "axis_name must name the axis"),
        (plugins.Misnamed, "axis_name is 'batch'"),
        (plugins.Careless, "layout gave"),
    ],
)
def test_a_faulty_strategy_fails_the_check(faulty, message):
    with pytest.raises(AssertionError, match=message):
        check_strategy(faulty)


@pytest.mark.parametrize("way", ["decorator", "entry point", "qualified name", "class"])
def test_a_plug_in_is_found_and_trains(way, tmp_path, monkeypatch):
    name = {"qualified name": "plugins:Rowwise", "class": plugins.Rowwise}.get(way, way)
    if way == "decorator":
        register(name)(plugins.Rowwise)
    elif way == "entry point":
        (info := tmp_path / "rowwise-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: rowwise\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[meshfit.strategies]\n{name} = plugins:Rowwise\n")
        monkeypatch.syspath_prepend(tmp_path)
    check_strategy(name)
    params = trained(name).state.params
    assert params["up"]["kernel"].sharding.spec == P("data")
    assert_close(params, plain_mlp(6))


def test_a_taken_name_is_refused():
    with pytest.raises(meshfit.UsageError, match="'fsdp' is taken"):
        register("fsdp")(plugins.Rowwise)


def test_replicas_shard_within_a_group_and_repeat_across():
    kernel = mlp("fsdp", strategy__replicas=2).state.params["up"]["kernel"]
    columns = {shard.device.id: shard.index[1].start for shard in kernel.addressable_shards}
    assert [columns[i] for i in range(8)] == [0, 8, 16, 24] * 2


def test_rules_reach_parameters_and_their_moments():
    state = mlp("fsdp", strategy__tensor=4, strategy__rules=[("up", ("tensor",))]).state
    specs = {x.sharding.spec for x in jax.tree.leaves(state) if x.shape == (16, 32)}
    assert specs == {P("data", "tensor")}
    assert state.params["up"]["bias"].sharding.spec == P(("tensor", "data"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": [("upp/kernel", (None, "tensor"))]}, "'upp/kernel' matches no parameter"),
        ({"rules": [("up/kernel", (None, "tensr"))]}, "'tensr' .* is not a mesh axis"),
        ({"rules": [("up/bias", (None, "tensor"))]}, "more axes than up/bias"),
        ({"rules": [("mlp", "tensor")]}, "no parameter is annotated with 'mlp'"),
        ({"tensor": 2}, "no parameter is split"),
        ({"replicas": 3}, "must be one of 1, 2, 4, 8"),
        (
            {"tensor": 3, "devices": (0, 1, 2), "rules": [("up", ("tensor",))]},
            "does not divide axis 0 of up/bias",
        ),
        ({"tensor": 2, "name": "pmap"}, "not supported by Pmap"),
    ],
)
def test_options_that_do_not_suit_are_refused(options, message):
    with pytest.raises(meshfit.UsageError, match=message):
        mlp("fsdp", **{f"strategy__{key}": value for key, value in options.items()}).fit()


def test_a_plug_in_that_names_its_axis_conforms():
    check_strategy(plugins.Named)


@pytest.mark.parametrize(
    "name, options",
    [
        ("pmap", {"replicas": 2}),
        ("jit", {"replicas": 2}),
        ("plugins:Rowwise", {"rules": [("up", ("tensor",))]}),
    ],
)
def test_an_option_that_has_no_effect_gets_a_warning(name, options):
    with pytest.warns(UserWarning, match=f"strategy.{next(iter(options))}=.* has no effect"):
        assert mlp(name, **{f"strategy__{key}": x for key, x in options.items()}).state.step == 0


@pytest.mark.filterwarnings("error:.*no effect")
def test_a_plug_in_that_reads_an_option_gets_no_warning():
    class Grouped(meshfit.strategies.Strategy):
        def layout(self, array):
            return P("data") if self.options.replicas < 4 and array.shape else P()

    assert mlp(Grouped, strategy__replicas=2).step == 0
