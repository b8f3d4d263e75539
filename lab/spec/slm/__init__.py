"""All that the lab knows of SLM Lab's two dialects. A spec in our own passes through unchanged.

Keys that only SLM Lab has are translated in any spec, unless the component has a key of that name. Its defaults, and
its habit of ignoring keys that belong to another component, apply only to a spec that was recognisably written for it.
"""
