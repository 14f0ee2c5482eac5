"""Table fits of earlier formats, which no migration can turn into a present one.

They predict as they did by overriding parts of `Fitted`. Only `storage.loading` imports them.
"""
