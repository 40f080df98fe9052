"""`interlock init`: a site and a slot, drafted from a table or from a simulator."""
