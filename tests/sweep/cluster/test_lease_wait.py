from gmdist.sweep.store import lease


def test_the_wait_for_a_dead_runs_lease_is_told_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.0)
    (tmp_path / "lease").touch()
    for told in (1, 0):
        waiter = lease.Lease(tmp_path / "lease")
        assert waiter.acquire(patience=0)
        waiter.release()
        assert capsys.readouterr().err.count("for its lease to end") == told
