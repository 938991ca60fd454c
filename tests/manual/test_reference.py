import re

from jaxrl.config.sections import Config
from jaxrl.rewards.config import RewardConfig
from tests.manual.reference import PAGE, current_page


def test_the_config_reference_is_current():
    assert PAGE.read_text() == current_page(), "Run `make docs`, which is `python -m tests.manual.reference`."


def test_the_reference_lists_every_key_that_a_saved_config_has():
    values = Config(model={"path": "x"}).by_key()
    keys = {f"rewards.N.{key}" for key in RewardConfig.model_fields} | values.keys() - {"rewards"}
    assert keys <= set(re.findall(r"^\| `([\w.]+)` \|", PAGE.read_text(), re.M))
