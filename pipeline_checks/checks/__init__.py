"""One file per topic: recordings in, findings and open questions out. No framework, no pytest."""
