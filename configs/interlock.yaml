# yaml-language-server: $schema=schemas/site.json
# A site: one daemon and its slots. Paths are relative to this file.
inbox: inbox               # candidates arrive as inbox/<slot>/<folder, archive or model file>
state: state               # the ledger, the store, the keys and the releases
listen: 127.0.0.1:9464     # /metrics, /healthz, the status pages and the controllers' API
slots: [slots/*.yaml]
