"""What a plain program sees: its own `__main__`, failures that it never asks about, and its end."""

from tests.support.lab import new_lab


def test_plain_pickle_finds_a_scripts_functions_and_classes_in_a_worker(run_script):
    source = """
        import multiprocessing, pickle

        class Model: ...

        def square(x):
            return x * x

        def squares():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.map(square, [2, 3])

        @nbc.remote
        class Saver:
            def save(self, model):
                return pickle.dumps(model)

        print(nbc.remote(squares).remote().result())
        print(type(pickle.loads(Saver.remote().save.remote(Model()).result())) is Model)
    """
    assert run_script(source) == "[4, 9]\nTrue\n"


def test_a_failure_is_told_once_if_and_only_if_no_one_can_read_it(script):
    source = """
        import contextlib, time
        def fail(*_):
            time.sleep(0.05)
            raise KeyError("broken")
        def named(name):
            return nbc.remote(fail, name=name)

        @nbc.remote
        class Broken:
            __init__ = look = fail

        with contextlib.suppress(KeyError):
            nbc.get([named("read").remote(named("passed on").remote()), named("read too").remote()])
        named("cancelled").remote().cancel()
        killed = nbc.remote(type("Killed", (), {"sleep": staticmethod(time.sleep)})).remote()
        killed.sleep.remote(600)
        nbc.kill(killed)
        for _ in range(3):
            named("dropped early").remote()
        nbc.wait([named("dropped late").remote()])
        Broken.remote().look.remote()
        while any(task.state in ("waiting", "running") for task in nbc.tasks()):
            time.sleep(0.05)
    """
    told = script(source).communicate(timeout=120)[1].split("nbcluster: ")[1:]
    assert sorted(each.partition(" failed")[0] for each in told) == [
        "Broken.look",
        "dropped early",
        "dropped late",
    ]
    assert all("KeyError: 'broken'" in each for each in told)


def test_a_program_that_ends_before_its_tasks_says_so(script):
    errors = script("import time\nnbc.remote(time.sleep).remote(600)").communicate(timeout=120)[1]
    assert "ends with 1 piece of work unfinished" in errors


def test_work_for_a_cluster_that_has_stopped_does_not_go_to_a_private_one(script):
    with new_lab() as lab:
        lab.head()
        source = f"""
            import subprocess, sys, time
            from nbcluster.api import session
            session.CONNECT_TIMEOUT = 2
            nbc.connect({str(lab.file)!r})
            stop = [sys.executable, "-m", "nbcluster", "stop", {str(lab.file)!r}]
            subprocess.run(stop, capture_output=True)
            while not session.active.client.ended:
                time.sleep(0.05)
            for _ in range(2):
                try:
                    print(nbc.remote(abs).remote(-1).result())
                except nbc.ClusterLostError:
                    print("lost")
        """
        assert script(source).communicate(timeout=120)[0] == "lost\nlost\n"
