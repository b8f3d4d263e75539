from lab.state import Stateful


def test_an_attribute_can_be_renamed_without_changing_a_checkpoint():
    class Before(Stateful):
        __module__, stored = "lab.before", "count"
        count, scratch = 7, 1

    class After(Stateful):
        __module__, stored = "lab.after", "count=tally"
        tally = 0

    after = After()
    after.load_state_dict(Before().state_dict())
    assert (after.tally, after.state_dict()) == (7, {"count": 7})
