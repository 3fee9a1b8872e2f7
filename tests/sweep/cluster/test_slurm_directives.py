import dask
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmdist import GmdistError
from gmdist.sweep.cluster.slurm.directives import cards_asked_for, with_a_card
from gmdist.sweep.cluster.slurm.jobs import asks_for_gpus

#: Each line, and the cards that it gets. tests/sweep/cluster/test_slurm.py holds these to a real Slurm.
CARDS = {
    "-G 1": 1,
    "-G2": 2,
    "--gpus a100:3": 3,
    "--gpus-per-node=2": 2,
    "--gpus-per-n=a100:2": 2,
    "--gpus-per-task=2": 2,
    "--gpus-per-socket=1 --sockets-per-node=1": 1,
    "--gres=gpu": 1,
    "--gres gpu:a100": 1,
    "--gres=gpu:a100:4": 4,
    "--gres=gres:gpu:2": 2,
    "--gres=gpu:2 -G 2": 2,
    "--gres=gpu:3 --gres=gpu:1": 1,
    "--partition=gpu --constraint=gpu80 --gres=gpu:2": 2,
    "--gres=gpu:1 # -G 2": 1,
    "--gres=gpu:0": 0,
    "--gres=gpu:2 --gres=none": 0,
    "-p gpu": 0,
    "--constraint=gpu80": 0,
    "--comment='-G 2' -J gpu": 0,
}
#: These need another cluster than the tests', or a newer Slurm.
ELSEWHERE = {
    "--exclude=gpu[01-08]": 0,
    "--mem-per-gpu=4G --cpus-per-gpu=2 --gpu-bind=closest --gres-flags=enforce-binding": 0,
    "--gres=gpumem:10G": 0,
    "--gres=tmp:10G,gpu:2080ti:2,gpu:1g.5gb": 3,
    "--gres=shard:8": 1,
    "--gpus=a100:2,v100:1": 3,
    "--tres-per-task=gres/gpu:2": 2,
    "--tres-per-task=cpu=4,gres/gpu:a100=3": 3,
    "--tres-per-task=cpu=4": 0,
}


@pytest.mark.parametrize(("line", "cards"), (CARDS | ELSEWHERE).items())
def test_the_cards_that_a_directive_asks_for(line, cards):
    with dask.config.set({"jobqueue.slurm.job-extra-directives": [line]}):
        assert asks_for_gpus() == bool(cards)
    assert cards_asked_for([line]) == cards
    assert cards_asked_for(with_a_card([line])) == (cards or 1)


@given(st.permutations(["-p gpu", "--exclude=gpu[01-08]", "-C gpu80", "--exclusive", "-G 3"]), st.integers(0, 5))
def test_the_order_of_directives_and_their_lines_do_not_matter(directives, cut):
    assert cards_asked_for([" ".join(directives[:cut]), *directives[cut:]]) == 3


def test_adding_a_card_keeps_the_other_resources():
    assert with_a_card(["--gres=tmp:10G,gpu:0"])[-1] == "--gres=tmp:10G,gpu:1"


def test_sbatchs_variables_win(monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:2")
    assert cards_asked_for(["--gres=gpu:4"]) == 2


@pytest.mark.parametrize("line", ["--comment='open", "--gres", "--gpus-per=1"])
def test_a_directive_that_cannot_be_read_is_named(line):
    with pytest.raises(GmdistError, match="cannot read the Slurm directives"):
        cards_asked_for([line])
