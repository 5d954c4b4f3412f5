"""One result, many renderings. Each is made from a report's JSON form."""
