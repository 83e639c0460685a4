"""The fast reading of common dates agrees with dateutil's."""

from datetime import UTC, datetime

from dateutil import parser
from hypothesis import given
from hypothesis import strategies as st

from slurmrecover.fleet.importing.dates import moment


@given(
    st.datetimes(datetime(1991, 1, 1), datetime(2099, 1, 1)),
    st.sampled_from(["%Y-%m-%d", "%Y-%-m-%-d", "%d/%m/%Y", "%-m/%-d/%Y", "%-d.%-m.%Y"]),
    st.sampled_from([" %-H:%M", "T%H:%M:%S", " %H:%M:%S.%f", " %H:%M:%S.5", ""]),
    st.sampled_from(["", "Z", "+05:30", "-0030"]),
)
def test_a_common_date_means_what_dateutil_reads(when, date, time, zone):
    text, day_first = when.strftime(date + time) + zone * bool(time), date.startswith(("%d", "%-d"))

    expected = parser.parse(text, dayfirst=day_first)

    assert moment(text, day_first, UTC) == expected.replace(tzinfo=expected.tzinfo or UTC).timestamp()
