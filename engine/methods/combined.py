"""One method's attention edit under another method."""

from dataclasses import dataclass, replace

from ..errors import InputError
from .devils import Devils
from .htdc import HTDC
from .plan import Context, Method, Plan


@dataclass(frozen=True)
class Combined(Method):
    """The edit applies to every branch of the contrast that has the image."""

    name = "combined"
    edit: Method = Devils()  # noqa: RUF009 (frozen)
    contrast: Method = HTDC()  # noqa: RUF009 (frozen)

    def plan(self, context: Context) -> Plan:
        edit, contrast = self.edit.plan(context), self.contrast.plan(context)
        if replace(edit, edit=None) != Plan():
            raise InputError(
                f"combined: {self.edit.name} does more than edit attention; "
                "use a method that does only that, such as Devils() or PAI(alpha=0, beta=0)"
            )
        if contrast.edit:
            raise InputError(f"combined: {self.contrast.name} edits attention too; turn its edit off")
        return replace(contrast, edit=edit.edit)
