"""The backend under ``DeviceStorage``.

The rows are columns in a device's memory. A Rust table, the *ledger*, has a stub in each row's slot, and so
chooses slots and keeps links, priorities, epochs and counts just as it would with the rows themselves.
"""
