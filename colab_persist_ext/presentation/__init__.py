"""Results, events and remedies as text or HTML, in each front end's own words."""
