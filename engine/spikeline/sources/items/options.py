"""The options of every connector that makes one event of each JSON item."""

from pydantic import Field

from spikeline.normalize.labels import FieldName
from spikeline.sources.options import SourceOptions
from spikeline.timeline.profile import Shape

MAX_TYPE_CHARACTERS = 200


class ItemOptions(SourceOptions):
    payload_key: FieldName | None = None
    """Where the items lie in the body, such as `data.events`. Default: the body is the item, or their list."""
    id_field: FieldName | None = None
    """The field that identifies an item. One that equals its last version is not stored again."""
    event_time_field: FieldName | None = None
    """The field with the event's time. Default: `timestamp`, `time` or the like, else the time of arrival."""
    event_type: str | None = Field(None, min_length=1, max_length=MAX_TYPE_CHARACTERS)
    """The type of each event, such as `deploy`."""
    event_type_field: FieldName | None = None
    """The field with the event's type. An item without it takes `event_type`."""

    def shape(self) -> Shape:
        return Shape(keys=[self.id_field] if self.id_field else [], time_column=self.event_time_field)
