"""Which image of a file is wanted, and which level of its pyramid."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import UsageError


@dataclass(frozen=True)
class Choice:
    level: int = 0
    series: int | str | None = None
    takes_first: bool = False  # Otherwise several images and no `series` are an error.

    def level_of(self, file: object, count: int) -> int:
        """Return the number of the level. A negative one counts from the smallest."""
        if not -count <= self.level < count:
            has = "only level 0" if count == 1 else f"levels 0 to {count - 1}"
            raise UsageError(f"{file} has no level {self.level}. It has {has}.")
        return self.level % count

    def image_of(self, file: object, names: Sequence[str], minor: Sequence[bool] = ()) -> int:
        """Return the image's number. A `minor` one, such as a thumbnail, must be asked for."""
        if not names:
            raise UsageError(f"{file} holds no image.")
        numbers = list(range(len(names)))
        if self.series is None:
            found = [n for n in numbers if not (minor and minor[n])] or numbers
        elif isinstance(self.series, str):
            found = [n for n in numbers if names[n].strip("/") == self.series.strip("/")]
        else:
            found = [numbers[self.series]] if -len(names) <= self.series < len(names) else []
        if len(found) == 1 or (self.series is None and self.takes_first):
            return found[0]
        listed = ", ".join([f"{n} ({name!r})" for n, name in enumerate(names[:20])])
        problem = f"holds {len(found)} images" if found else f"has no series {self.series!r}"
        raise UsageError(
            f"{file} {problem}. Choose one by its number or name, as in series=0, which imread and "
            f"iminfo take. It has: {listed}{', ...' * (len(names) > 20)}"
        )
