"""Groups, field types, transforms, warping and random poses. All pixel conventions live here."""
