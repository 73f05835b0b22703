import json
import random

ANIMALS = {"cat": "It purrs.", "dog": "It barks.", "bird": "It sings."}


def conversations(count, seed=0, turns=3):
    """Distinct ones of uneven lengths, whose answers follow from the last word of their questions."""
    rng = random.Random(seed)
    return [
        [
            message
            for animal in rng.choices(list(ANIMALS), k=rng.randint(1, turns))
            for message in (
                {"role": "user", "content": f"{number} the {animal}"},
                {"role": "assistant", "content": ANIMALS[animal]},
            )
        ]
        for number in range(count)
    ]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_conversations(path, chats):
    return write_records(path, [{"messages": messages} for messages in chats])
