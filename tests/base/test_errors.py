import pytest

from quantkit import InputError
from quantkit.base.errors import check_choice


@pytest.mark.parametrize(
    ("value", "ending"), [("8", "Write it without quotes."), ("blok", "Did you mean 'block'?"), (8.0, "not 8.0.")]
)
def test_a_wrong_choice_gets_a_hint_that_helps(value, ending):
    with pytest.raises(InputError) as refusal:
        check_choice("bits", value, (8, "block"))
    assert str(refusal.value).endswith(ending)
