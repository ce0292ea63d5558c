"""Operations, which the manual calls clean-ups. To add one, subclass `base.Operation` in a module of this package."""
