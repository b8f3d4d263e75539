import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def quick():
    """Reports have tests of their own and cost more than these runs; so does a second thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lab.report.report.write_report", lambda path: None)
        yield
    torch.set_num_threads(threads)
