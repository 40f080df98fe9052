# The site that interlock.service runs. Edits take effect by themselves, except those to inbox, state, listen and tls.
inbox: /var/spool/interlock
state: /var/lib/interlock
listen: 127.0.0.1:9464
slots: [slots/*.yaml]
