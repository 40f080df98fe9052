# A whole config for a Prometheus on the daemon's own machine. To join one that exists, copy the job and the rule file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The rules InterlockDown and InterlockNotScraped look for this job's name.
  - job_name: interlock
    static_configs:
      - targets: ["127.0.0.1:9464"]
    # Off loopback, with the files from `interlock enroll-reader prometheus --out /etc/prometheus/interlock`:
    # scheme: https
    # authorization: {credentials_file: /etc/prometheus/interlock/token}
    # tls_config: {ca_file: /etc/prometheus/interlock/daemon.pem, server_name: interlock}
