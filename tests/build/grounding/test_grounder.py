import pickle
from dataclasses import replace

from mircaps import Filters
from mircaps_build.grounding.grounder import Grounder
from mircaps_build.grounding.models import Settings
from mircaps_build.grounding.plan import coverage_of, plan_chunks
from mircaps_build.grounding.scenes.writer import SceneWriter
from mircaps_build.runs.models import ModelOptions
from mircaps_build.runs.runner import Scope
from mircaps_core.folder.generated import grounding_results
from mircaps_core.folder.store import read_folder
from tests.build.grounding.stand_ins import BLOCKS, add_blocks, links, packed


def test_a_grounder_with_another_narrator_works_from_pickled_values_into_logs_of_its_own(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, ["red", "green"], seeds=[0])
    models.answers["scene"] = lambda _: "[A man]<obj1> walks past [a red car]<obj2>."
    folder, settings = read_folder(root), Settings(models=ModelOptions(endpoint=models.server.url, concurrency=2))
    recipe = Grounder(settings).recipe
    coverage = coverage_of(folder, Scope(folder, Filters(), None), settings, recipe)
    (plan,) = plan_chunks(folder, coverage, settings, recipe)
    settings, images = pickle.loads(pickle.dumps((settings, list(plan.images(folder, plan.costs().nonzero()[0])))))

    def keep(kind, row):
        with grounding_results(read_folder(root), kind).log() as log:
            log.append([row])

    grounder = Grounder(settings)
    grounder.narrator = SceneWriter(replace(grounder.asking, constrains_json=False))
    grounder.run(images, 0, keep, lambda _: None)

    assert models.ground().images == 0
    assert links(packed(root)[0]) == [("A man", [BLOCKS["green"][1]]), ("a red car", [BLOCKS["red"][1]])]
    (call,) = models.calls("scene")
    assert "square brackets" in call.prompt and "response_format" not in call.body
