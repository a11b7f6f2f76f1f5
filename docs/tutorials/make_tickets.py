"""Write made-up support tickets for four help desks, into ./desks.

There are six kinds of ticket. Each desk has labelled three kinds, and receives all six.
"""

import csv
import random
from pathlib import Path

WORDINGS = {
    "refund": ["I want my money back for the {}.", "Can I return the {}?", "Take this {} back."],
    "repair": ["My {} is broken.", "Can you fix my {}?", "The {} has stopped working."],
    "delivery": ["When will my {} arrive?", "The {} has not come.", "Please track my {}."],
    "advice": ["Which {} is best?", "Help me choose a {}.", "Can you recommend a {}?"],
    "stock": ["Do you have a {} left?", "Is the {} available?", "Is the {} sold out?"],
    "price": ["How much is the {}?", "What does a {} cost?", "Is there a discount on the {}?"],
}
LABELLED_BY = {
    "acme": ["refund", "repair", "delivery"],
    "bolt": ["advice", "stock", "price"],
    "cask": ["refund", "delivery", "stock"],
    "dune": ["repair", "advice", "price"],
}
# Each file has its own products, so no test prompt is trained on.
PRODUCTS = {
    "train": ["lamp", "desk", "phone", "kettle", "bike", "tent", "sofa", "drill", "radio", "clock"],
    "test": ["oven", "guitar", "laptop", "heater"],
    "unanswered": ["fridge", "camera", "printer", "mirror", "toaster", "scooter"],
}

for desk, labelled in LABELLED_BY.items():
    folder = Path("desks", desk)
    folder.mkdir(parents=True, exist_ok=True)
    for split, products in PRODUCTS.items():
        kinds = labelled if split == "train" else list(WORDINGS)
        rows = [
            {"prompt": wording.format(product), "response": kind}
            for kind in kinds
            for wording in WORDINGS[kind]
            for product in products
        ]
        random.Random(desk).shuffle(rows)
        columns = ["prompt"] if split == "unanswered" else ["prompt", "response"]
        with (folder / f"{split}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
