"""`fit` with its default settings on 2,000 pictures of one kind of Fashion-MNIST object."""

import argparse
from pathlib import Path

import affinet as an
from affinet.data.idx import read_mnist

KINDS = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path, help="folder of the four Fashion-MNIST files")
    parser.add_argument("--kind", choices=KINDS.split(), default="ankle-boot")
    arguments = parser.parse_args()
    label = KINDS.split().index(arguments.kind)
    training, test = (
        images[labels == label]
        for images, labels in (read_mnist(arguments.fashion, part) for part in ("train", "test"))
    )
    canon = an.fit(training[:2000])
    print(canon.card["scores"])
    print(an.evaluate(canon, test))


if __name__ == "__main__":
    main()
