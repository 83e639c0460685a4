"""The collector and its dashboard. It only watches: no node waits for it, and it commands none.

`server` takes the nodes' reports into `store`. Each of `pages` makes a `page` of data from that, which `html` and
`exports` turn into HTML, JSON, CSV and text. `importing` adds faults from before the daemon.
`access` says who is calling, and `tasks` ask Slurm and post to a webhook.
"""
