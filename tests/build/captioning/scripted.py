"""A model for the loopback chat server that answers each aspect of the default recipe well."""

import re

from tests.standins.chat_server import Answer

ANSWERS = {
    "caption for this|Describe this (?:picture|image)|Describe the (?:safety )?\\w+\\.$": "A {name} waits by a kerb.",
    "size of": "The {name} is small and low.",
    "color": "The {name} is red.",
    "doing": "The {name} is turning left.",
    "condition|posture|pose|Describe how": "The {name} looks clean.",
    "background": "Around the {name} there is a lawn.",
    "detail|surface": "The {name} has a sticker.",
}
ASPECTS = ["object", "size", "colour", "action", "state", "scene", "detail"]


def is_question(call):
    return "Yes or No" in call.prompt


def aspect_of(call):
    prompt = call.prompt.partition("\nAnswer")[0].partition("\nThis is about")[0]
    found = [name for name, sign in zip(ASPECTS, ANSWERS, strict=True) if re.search(sign, prompt, re.M)]
    return None if is_question(call) else found[0]


def good(call):
    """Like most servers, it takes no notice of how it is asked to begin."""
    if is_question(call):
        return "Yes"
    named = re.search(r"about the (.+) in the middle|(?:picture|image) shows (?:an? )?(\w+)", call.prompt)
    name = (named[1] or named[2]) if named else "car"
    return list(ANSWERS.values())[ASPECTS.index(aspect_of(call))].format(name=name)


def but(aspect, *answers):
    """`good`, except that the tries at this aspect get these answers in turn, and then the last one again."""
    tries = {}

    def respond(call):
        if aspect_of(call) != aspect:
            return good(call)
        tries[call.image_url] = count = tries.get(call.image_url, 0) + 1
        return answers[min(count, len(answers)) - 1]

    return respond


def odds(log_odds):
    return Answer("Yes" if log_odds > 0 else "No", top_logprobs={"Yes": -9 + log_odds, "No": -9})
