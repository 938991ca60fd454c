import html.parser
import shutil

import jaxrl
from tests import tiny

HOSTILE = "</td><script>alert(1)</script>\x1b[2J"
AS_TEXT = HOSTILE.replace("\x1b", r"\x1b")


class Page(html.parser.HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += f"{data}|"


def test_objects_show_what_matters_and_markup_in_it_stays_text(make, tiny_model, tmp_path):
    # This model's word for `a` is hostile, and so is the folder that it lies in.
    folder = shutil.copytree(tiny_model, tmp_path / "<img src=x>")
    words = folder / "tokenizer.json"
    words.write_text(words.read_text().replace('"a":', f'"{HOSTILE}":'.replace("\x1b", r"\u001b")))
    trainer = make(model=folder, data={"train": tiny.ROWS, "input_template": "<b>${prompt}$"})
    rollout = trainer.score(trainer.sample())
    completion = next(it for it in trainer.generate(rollout.prompts, group_size=4) if HOSTILE in it.text)
    for shown, in_both, in_page in [
        (trainer, ["<img src=x>", "19,616", "0 of 3", "share_of_vowels"], []),
        (trainer.config, ["<b>${prompt}$", "rollout.group_size"], ["algorithm.clip_low|0.2"]),
        (jaxrl.RolloutModel(folder), ["<img src=x>", "none yet"], []),
        (jaxrl.load(folder)[0], ["19,616", "float32"], []),
        (completion, [AS_TEXT, f"{len(completion.token_ids)} tokens"], []),
        (rollout, [], [AS_TEXT, rollout.prompts[3], f"|{rollout.scores[0, 0]:.3g}|"]),
    ]:
        page = Page(shown)
        assert page.tags <= {"details", "summary", "table", "tr", "th", "td"}
        assert all(text in page.text for text in in_both + in_page), page.text
        assert all(text in repr(shown) for text in in_both), repr(shown)
        assert repr(shown).isprintable() and len(repr(shown)) < 600
    assert f"mean score {rollout.scores.mean():.3f}" in repr(rollout)
    assert "clip_low" not in repr(trainer.config)
