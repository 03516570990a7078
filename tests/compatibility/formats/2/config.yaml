ssh:
  kept:
    user: ubuntu
    hosts:
      - {ip: box, accelerators: {1080: 1, 2080: 1}}
clusters: {lease_seconds: 60}
jobs: {give_up_minutes: 90}
