from fedrobust import environment
from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Scripted
from fedrobust.agents.rollouts import run_episodes


def played(like, policy="expert", tasks=range(3), **options):
    own = environment(like)
    own.load()
    return run_episodes(Scripted(policy), [Episode(own, task, **options) for task in tasks])


def begun(like, task=0, **options):
    own = environment(like)
    own.goal = own.reset(task, **options)
    return own


def assert_only_the_expert_earns(like, tasks=range(3)):
    assert [each.reward for each in played(like, "expert", tasks)] == [1] * len(tasks)
    for policy in ("empty", "cheat"):
        done = played(like, policy, tasks)
        assert {value for each in done for value in each.rewards.values()} == {0}
